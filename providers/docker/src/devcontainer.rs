//! The part of `devcontainer.json` that stays inside the container.

mod build;
mod compose;
mod file;
mod hooks;
mod keys;
mod profile;
mod settings;
mod variables;

use bollard::Docker;
use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Result, Spec};

pub(crate) use self::file::DevContainer;
use self::file::{Need, Origin};
pub(crate) use self::hooks::SetUp;
pub(crate) use self::profile::LOAD_PROFILE;
use self::settings::Settings;
use self::variables::Variables;
use crate::container::Blueprint;
use crate::errors::Purpose;
use crate::images;
use crate::platform::Platform;

/// The way out for whatever only the specification's own tools can build.
const PREBUILD: &str = "build the image with `devcontainer build --workspace-folder . --image-name NAME`, and set \
                        image = \"NAME\" beside `devcontainer`";

impl DevContainer {
    /// Pulls or builds the image, and puts the settings of its label beneath those of the file.
    pub(crate) async fn blueprint(
        &self,
        client: &Docker,
        platform: Option<Platform>,
        spec: &Spec,
    ) -> Result<Blueprint> {
        let image = match &self.origin {
            Origin::Build(build) => build.run(client, self, platform.as_ref(), spec).await?,
            Origin::Image(image) | Origin::Prebuilt(image) => {
                images::ensure(client, image, platform.as_ref(), spec).await?;
                image.clone()
            }
        };
        let config = client.inspect_image(&image).await.to("inspect the image")?.config.unwrap_or_default();
        let mut label = Settings::of_label(&config.labels.unwrap_or_default());
        if let Origin::Prebuilt(_) = self.origin {
            self.check_features(&image, &label)?;
            // Such an image's label already has the file's hooks.
            label.hooks.retain(|hook| !self.settings.hooks.contains(hook));
        }
        let settings = label.beneath(self.settings.clone());

        let mut variables = Variables::of(config.env, self.id());
        let mut env = variables.extend(&settings.container_env);
        env.extend(variables.extend(&settings.remote_env));
        let users = [&settings.remote_user, &settings.container_user].into_iter().flatten();
        Ok(Blueprint {
            image,
            platform,
            user: users.map(|user| variables.fill(user)).find(|user| !user.is_empty()),
            env: env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            set_up: Some(SetUp::new(&settings, &variables)),
            ..Blueprint::default()
        })
    }

    /// An image that was built from an older file may lack a feature.
    fn check_features(&self, image: &str, label: &Settings) -> Result<()> {
        let is_built_in = |need: &&Need| label.features.iter().any(|id| Need::feature(id).name == need.name);
        let missing: Vec<_> = self.features.iter().filter(|need| !is_built_in(need)).map(|need| &*need.name).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let path = self.path.display();
        let missing = one_line(missing.join(", "), 300);
        let message = format!("{path}: the image {image} was built without the features {missing}: {PREBUILD}");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
